class WatchSet:
    """What must be watched for something that was read, such as a scan's result, to stay true."""

    def __init__(self) -> None:
        # The names that were looked up in each directory, by its real path. None stands for any name.
        self.directories: dict[str, set[str] | None] = {}
        self.with_files: set[str] = set()  # directories where writes to a regular file matter too
        self.links = False
        self.uevents = False
        self.mount_table = ""  # It was read for the disks that are mounted.
        self.needs_polling = False  # some of it can change with no event

    def note(self, directory: str, name: str | None) -> None:
        names = self.directories.setdefault(directory, set())
        if name is None:
            self.directories[directory] = None
        elif names is not None:
            names.add(name)

    def add(self, other: "WatchSet") -> None:
        """Also watch the directories of `other`."""
        self.needs_polling |= other.needs_polling
        for directory, names in other.directories.items():
            for name in (None,) if names is None else names:
                self.note(directory, name)

    def leads_through(self, path: str) -> bool:
        """Whether a mount at `path` would change what was read."""
        directory, _, name = path.rpartition("/")
        names = self.directories.get(directory or "/", ())
        return names is None or name in names or (self.uevents and "/sys/" in path)
