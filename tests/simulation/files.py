"""Attachment files in memory. A power failure truncates those that were not synced."""

from hashlib import sha256

from conduit.model.message import Attachment, AttachmentSet


def remove_hashes(attachments):
    files = [Attachment(file.name, file.size, "") for file in attachments.files]
    return AttachmentSet(attachments.directory_name, files)


class MemoryAttachmentStorage:
    def __init__(self):
        self.contents = {}  # By directory name and file name.
        self.free_bytes = 2**40
        self._synced_keys = set()
        self._directory_count = 0

    def get_free_bytes(self):
        return self.free_bytes

    def get_sizes(self, attachments):
        return [len(data or b"") for data in self.read_all(attachments)]

    def read(self, directory_name, file, offset, length):
        if (directory_name, file.name) not in self.contents:
            raise FileNotFoundError(file.name)
        return self.contents[directory_name, file.name][offset : offset + length]

    def write(self, directory_name, file, offset, data):
        key = (directory_name, file.name)
        if offset and key not in self.contents:
            raise FileNotFoundError(file.name)
        previous = self.contents[key].ljust(offset, b"\0") if offset else b""
        self.contents[key] = previous[:offset] + data + previous[offset + len(data) :]
        self._synced_keys.discard(key)

    def finish(self, attachments):
        for file in attachments.files:
            key = (attachments.directory_name, file.name)
            if sha256(self.contents.setdefault(key, b"")).hexdigest() != file.sha256:
                self.delete(attachments.directory_name)
                return file
            self._synced_keys.add(key)
        return None

    def delete(self, directory_name):
        self.contents = {k: data for k, data in self.contents.items() if k[0] != directory_name}

    def truncate_unsynced(self):
        for key, data in self.contents.items():
            if key not in self._synced_keys:
                self.contents[key] = data[: len(data) // 2]

    def stage(self, contents):
        """Store files as a client does before it sends them. Return None if there are none."""
        if not contents:
            return None
        self._directory_count += 1
        attachments = AttachmentSet(f"{self._directory_count:032x}", [])
        for index, data in enumerate(contents):
            attachments.files.append(
                Attachment(f"file{index}", len(data), sha256(data).hexdigest())
            )
            self.write(attachments.directory_name, attachments.files[-1], 0, data)
        self.finish(attachments)
        return attachments

    def begin_copy(self, attachments):
        """Cut staged files to half. Return a function that completes them, and runs a callback."""
        keys = [(attachments.directory_name, file.name) for file in attachments.files]
        whole = {key: self.contents[key] for key in keys}
        self.contents |= {key: data[: len(data) // 2] for key, data in whole.items()}

        def finish_copy(on_copied):
            self.contents |= whole
            on_copied()

        return finish_copy

    def read_all(self, attachments):
        files = attachments.files if attachments else []
        return [self.contents.get((attachments.directory_name, file.name)) for file in files]
