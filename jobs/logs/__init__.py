"""Log files on the server: writing, following and searching them."""
