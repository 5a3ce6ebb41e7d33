"""Saves $SKYWEB_OUTPUT on the server at moments when its files are whole, and restores it."""
