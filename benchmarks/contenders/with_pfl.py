"""FedAvg in pfl-research, alone or under torchrun. Each process scores a share of the test set."""

import numpy as np
import torch
import torch.distributed as dist
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch.nn import functional
from workload import (
    TEST_BATCH,
    accuracy,
    announce,
    examples,
    job,
    new_model,
    new_optimizer,
    shuffled_rows,
)

NEVER = 10**9


class Test(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        score = accuracy(module, rank, ranks)
        if ranks > 1:
            dist.all_reduce(score)
        if rank == 0:
            announce(score.item())
        return False, Metrics()


def client_data(client):
    rows = shuffled_rows(client)
    return Dataset([tensor[rows] for tensor in examples("train")], user_id=str(client))


config, module = job().config, new_model()
np.random.seed(config.seed)
module.loss = lambda inputs, labels: functional.cross_entropy(module(inputs), labels)
module.metrics = lambda inputs, labels: {}
# With the sizes, it balances the clients over its processes.
sizes = {client: job().partition.size(client) for client in range(job().partition.clients)}
clients = FederatedDataset(client_data, get_user_sampler("minimize_reuse", list(sizes)), sizes)
FederatedAveraging().run(
    NNAlgorithmParams(
        central_num_iterations=config.rounds,
        evaluation_frequency=NEVER,
        train_cohort_size=job().cohort,
        val_cohort_size=0,
    ),
    SimulatedBackend(clients, clients, postprocessors=[WeightByDatapoints()]),
    PyTorchModel(module, new_optimizer, torch.optim.SGD(module.parameters(), lr=1)),
    NNTrainHyperParams(
        local_num_epochs=config.local.epochs,
        local_learning_rate=config.local.lr,
        local_batch_size=config.local.batch_size,
        local_max_grad_norm=config.local.clip,
    ),
    NNEvalHyperParams(local_batch_size=TEST_BATCH),
    callbacks=[Test()],
    send_metrics_to_platform=False,
)
