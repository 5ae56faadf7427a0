"""The built-in methods. They are an ordinary plugin, and use only what any other can."""

import tte_registry as tte
from tte_methods.deyo import DeYO
from tte_methods.sar import SAR
from tte_methods.source import Source
from tte_methods.tent import Tent


@tte.hookimpl
def tte_register_methods() -> dict[str, type[tte.Method]]:
    return {"source": Source, "tent": Tent, "sar": SAR, "deyo": DeYO}
