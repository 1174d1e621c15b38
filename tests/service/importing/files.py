import io
import zipfile
from urllib.parse import urlencode

from openpyxl import Workbook


def post_import(api, content, kind="products", **options):
    content = content.encode() if isinstance(content, str) else content
    url = f"/api/v1/{kind}/import?{urlencode(options)}"
    return api.post(url, content, content_type="application/x-www-form-urlencoded")


def get_error_message(response):
    assert response.status_code in (400, 413), response.json()
    return response.json()["error"]["message"]


def build_workbook(*rows, formats=None, edit=None):
    book = Workbook()
    for row in rows:
        book.active.append(row)
    for cell, number_format in (formats or {}).items():
        book.active[cell].number_format = number_format
    if edit:
        edit(book)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def replace_workbook_xml(content, old, new):
    """Return the workbook `content` with `old` replaced by `new` in its XML, as another program might write it."""
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(buffer := io.BytesIO(), "w") as copy:
        assert any(old in source.read(name) for name in source.namelist())
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(old, new), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
