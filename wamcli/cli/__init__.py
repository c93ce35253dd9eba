"""The `wam` command, with one module for each subcommand. Heavy libraries are imported only when work starts."""
