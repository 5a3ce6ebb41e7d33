"""`changepassword` and `rotate_key`."""
