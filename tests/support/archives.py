"""The bytes of archives, from pairs of a member's name and its bytes."""

import io
import tarfile
import zipfile


def tar_of(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def zip_of(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return file.getvalue()
