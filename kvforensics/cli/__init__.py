"""The commands, one module each, listed in `main.COMMANDS`.

A command's docstring is its help, `add_arguments(parser)` declares its flags, and `run(arguments)` returns its exit
status. Every module is loaded to build the parser, so each imports pandas, h5py and the like only inside `run`.
"""
