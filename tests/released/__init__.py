"""The interfaces, traces and answers of the release at commit ea8ab78, and those that were pinned since."""
