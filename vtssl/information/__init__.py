"""How much one array says about another, for any rows that were drawn independently."""

from vtssl.information.entropy import ConditionalEntropy, conditional_entropy
from vtssl.information.estimate import Estimate
from vtssl.information.mutual import mutual_information

__all__ = ["ConditionalEntropy", "Estimate", "conditional_entropy", "mutual_information"]
