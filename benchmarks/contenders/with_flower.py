"""FedAvg in Flower's simulator, with one Ray actor a core. Nothing leaves the loopback address."""

import os

# Both libraries read these as they are imported.
os.environ |= {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from ray._private.node import Node
from workload import DEVICE, accuracy, announce, job, new_model, train

OBJECT_STORE_BYTES = 256 * 2**20
client_app, server_app = ClientApp(), ServerApp()


@client_app.train()
def visit(message, context):
    model = new_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    size = train(model, int(context.node_config["partition-id"]))
    metrics = MetricRecord({"num-examples": size})
    reply = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(reply, reply_to=message)


@server_app.main()
def serve(grid, context):
    model, clients = new_model(), job().partition.clients

    def test(round, arrays):
        if round:
            model.load_state_dict(arrays.to_torch_state_dict())
            announce(accuracy(model).item())

    strategy = FedAvg(
        fraction_train=job().cohort / clients,
        fraction_evaluate=0,
        min_train_nodes=job().cohort,
        min_available_nodes=clients,
    )
    strategy.start(grid, ArrayRecord(model.state_dict()), job().config.rounds, evaluate_fn=test)


if __name__ == "__main__":
    # Even with the dashboard and statistics off, this process asks cloud metadata services who
    # they are. A simulation does not need it.
    Node.start_api_server = lambda *args, **kwargs: None
    cores = min(len(os.sched_getaffinity(0)), job().cohort)
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": (DEVICE.type == "cuda") / cores},
        "init_args": {
            "address": "local",
            "num_cpus": cores,
            "object_store_memory": OBJECT_STORE_BYTES,
            "_memory": cores * 2**31,
        },
    }
    run_simulation(server_app, client_app, job().partition.clients, backend_config=backend)
