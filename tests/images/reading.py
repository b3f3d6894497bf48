"""Helpers that read an image part's URL as the gateway does."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from chiasm_core.errors import RequestError, error_param
from chiasm_core.settings import Api
from chiasm_gateway.admission import AdmissionControl
from chiasm_gateway.conversation import Attachment
from chiasm_gateway.media.sources.reader import SourceReader
from tests.images.files import WHERE


@asynccontextmanager
async def url_reader(**settings):
    """Yield a function that reads an image part's URL within one admitted request."""

    async def read_url(url, charge=int):
        with error_param(WHERE):
            return await reader.read(Attachment(url, "auto", WHERE), ctx, charge)

    reader = SourceReader(Api(**settings), files=None)
    try:
        async with AdmissionControl(reader.settings).admit("") as ctx:
            yield read_url
    finally:
        await reader.fetcher.close()


def read(url, charge=int, **settings):
    async def run():
        async with url_reader(**settings) as read_url:
            return await read_url(url, charge)

    return asyncio.run(run())


def refusal(url, kind=RequestError, **settings):
    with pytest.raises(kind) as caught:
        read(url, **settings)
    assert caught.value.param == WHERE
    return str(caught.value)
