"""The faulty adapter, with a memory that goes bad on request."""

from tests.support.plugins.faults import lasting
from tests.support.plugins.faulty import FaultyAdapter


class WornCard(FaultyAdapter):
    def sensors(self):
        return {"ecc_errors": float(lasting("ecc"))}
