"""An observer says what to measure at one site, and acts on the result."""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from torch import Tensor

from normtools.engine.moments import SampleMoments
from normtools.engine.sites import Site, Sites
from normtools.engine.tally import Tally
from normtools.errors import some
from normtools.layers.walk import Norm
from normtools.reports.base import label


class Observer:
    """Measures a site's input and does nothing more. Subclasses act."""

    def values(self, x: Tensor) -> Tensor:
        """Return what is to be measured, given the site's input."""
        return x

    def see(self, samples: SampleMoments) -> None:
        """Act on one call's moments, before the layer runs."""

    def act(self, tally: Tally) -> None:
        """Act on all that the site has received so far, before the layer runs."""


AnyObserver = TypeVar("AnyObserver", bound=Observer, covariant=True)


class Observers(Generic[AnyObserver]):
    """The observers of some layers. Each is made when its site is first met, since only a pass shows slices."""

    def __init__(self, norms: Sequence[Norm], make: Callable[[Site], AnyObserver], by_module: bool = False) -> None:
        self.sites, self._make = Sites(norms, by_module), make
        self._made: dict[Site, AnyObserver] = {}

    def __getitem__(self, site: Site) -> AnyObserver:
        if site not in self._made:
            self._made[site] = self._make(site)
        return self._made[site]

    def names(self, sites: Iterable[Site]) -> str:
        """Return the names of these sites' layers, for a message."""
        return some([label(self.sites.norms[layer].name) for layer in sorted({site.layer for site in sites})])
