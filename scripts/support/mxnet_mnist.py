"""For the MNIST scripts of Gluon and Module."""


def save_checkpoint(folder: Path, state: dict[str, NDArray], metrics: dict, rates: Rates) -> None:
    run = {"metrics": metrics, "rates": rates.state_dict()}
    write_checkpoint(folder, state, run)
