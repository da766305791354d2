"""The variants of fuzzy c-means. Pass a name as `variant=`, or an object to set its parameters."""

from dfcm.variants.base import FCM
from dfcm.variants.entropy import Entropy
from dfcm.variants.gath_geva import GathGeva
from dfcm.variants.gustafson_kessel import GustafsonKessel
from dfcm.variants.multi_center import MultiCenter
from dfcm.variants.noise import Noise
from dfcm.variants.possibilistic import Possibilistic
from dfcm.variants.spatial import Spatial

__all__ = [
    "BY_NAME",
    "FCM",
    "Entropy",
    "GathGeva",
    "GustafsonKessel",
    "MultiCenter",
    "Noise",
    "Possibilistic",
    "Spatial",
]

BY_NAME: dict[str, type[FCM]] = {
    variant.name: variant
    for variant in (
        FCM,
        Entropy,
        GathGeva,
        GustafsonKessel,
        Noise,
        Possibilistic,
        Spatial,
        MultiCenter,
    )
}
