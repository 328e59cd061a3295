"""Answer a caller's mistake with its gRPC status."""

import contextlib
from collections.abc import AsyncIterator

import grpc

from tercet.errors import first_line
from tercet.net import rpc
from tercet_buffer.calls import BAD_INPUT
from tercet_buffer.client_tables import OutOfRangeError
from tercet_buffer.run.state import StaleTrainerError

_MAX_DETAIL = 1000


@contextlib.asynccontextmanager
async def as_status(context: rpc.Context) -> AsyncIterator[None]:
    """Abort the call with the fitting status if the block raises an error that is the caller's."""
    try:
        yield
    except StaleTrainerError as error:
        await context.abort(grpc.StatusCode.ABORTED, str(error))
    except OutOfRangeError as error:
        await context.abort(grpc.StatusCode.OUT_OF_RANGE, str(error))
    except rpc.RefusedError as error:
        await context.abort(error.code, str(error)[:_MAX_DETAIL])
    except BAD_INPUT as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, first_line(error)[:_MAX_DETAIL])
