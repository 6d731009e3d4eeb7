"""PMIx for Python, with the names and signatures of OpenPMIx's binding.

>>> from pmix import *
>>> client = PMIxClient()
>>> status, me = client.init([])
"""

from ._pmix import *
from ._pmix import __all__ as __all__
