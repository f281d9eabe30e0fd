from etude.reporting.model_card import Provenance

__all__ = ["Provenance"]
