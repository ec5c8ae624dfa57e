"""Released inputs that `pydantic.ByteSize` and python-multipart's `FormParser` would refuse or misread."""

import pytest

from tests.support.pictures import flat
from tripod.api.uploads import find_images
from tripod.sizes import parse_size


@pytest.mark.parametrize(("text", "size_bytes"), [("512Mi", 512 << 20), ("4Gi", 4 << 30), ("1.5 GB", 1_500_000_000)])
def test_sizes_are_read_as_kubernetes_and_people_write_them(text, size_bytes):
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize("text", ["1,5GB", "1.2.3GB", "4 GB each", "0"])
def test_a_malformed_size_is_refused_and_not_read_in_part(text):
    with pytest.raises(ValueError, match="such as 512MiB"):
        parse_size(text)


@pytest.mark.parametrize("header", [b'Content-Disposition: form-data; filename="a.png"', b"Content-Type: image/png"])
def test_a_part_without_a_field_name_is_an_image(header):
    body = b"--b\r\n%b\r\n\r\n%b\r\n--b--\r\n" % (header, flat(3))
    assert [upload.data for upload in find_images(body, "multipart/form-data; boundary=b", 4).uploads] == [flat(3)]
