"""FedAvg as a plain PyTorch loop in one process."""

from workload import accuracy, announce, job, new_model, train

server, client_model = new_model(), new_model()
for round in range(1, job().config.rounds + 1):
    start, sums, total = server.state_dict(), {}, 0
    for client in job().sample(round, job().cohort):
        client_model.load_state_dict(start)
        size = train(client_model, client)
        total += size
        for name, tensor in client_model.state_dict().items():
            sums[name] = sums.get(name, 0) + size * tensor
    server.load_state_dict({name: tensor / total for name, tensor in sums.items()})
    announce(accuracy(server).item())
