"""HypCluster (Mansour, Mohri, Ro and Suresh, 2020, "Three Approaches for Personalization with
Applications to Federated Learning").

    j_i = argmin_j F_i(w_j);  y_i = SGD(w_{j_i});  w_j ← w_j + Σ_{i: j_i = j} p_i (y_i − w_j)

This is IFCA's round, with p_i in proportion to the client's number of examples.
"""

from typing import Literal

from fedrt.algorithms.ifca import IFCA


class HypCluster(IFCA):
    """Each client trains the best of k models, and counts by its number of examples."""

    weights: Literal["samples", "uniform"] = "samples"
    """Whether a client counts by its number of examples, or all count alike."""
