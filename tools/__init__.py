"""Commands that span the tasks: the installed command, `new` and `compare`."""
