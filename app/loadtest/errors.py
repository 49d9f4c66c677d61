"""The one error that the load tester shows its user."""


class LoadTestError(Exception):
    """The test cannot run as asked. The message names the cause."""
