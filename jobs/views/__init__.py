"""The dashboard's main pages. The pool pages are here too, because they show jobs and `pools` cannot import `jobs`."""
