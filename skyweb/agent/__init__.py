"""The worker agent: connects to the server, and runs allocations under supervisors that outlive it."""


def main(argv: list[str] | None = None) -> int:
    # Imported late because supervisors load this package too, and must stay small.
    from skyweb.agent import command

    return command.main(argv)
