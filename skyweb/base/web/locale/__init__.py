"""The formats in which Django writes values, as in its admin. See FORMAT_MODULE_PATH."""
