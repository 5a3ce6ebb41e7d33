"""The worker agent: connects to the server, and runs allocations under supervisors that outlive it."""


def main(argv: list[str] | None = None) -> int:
    # Imported late because every supervisor imports this package too, and `command` would add to its memory.
    from skyweb.agent import command

    return command.main(argv)
