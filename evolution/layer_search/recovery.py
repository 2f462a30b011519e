"""Recovers corrupt files. The best model is stored twice: as a Keras file, and as weights."""

import warnings

from evolution.core.errors import FormatError
from evolution.evolve.study import Study
from evolution.layer_search.storage import SearchStorage
from evolution.storage.atomic_io import is_valid_archive
from evolution.train.messages import ModelState


def recover_artifacts(store: SearchStorage, study: Study) -> None:
    """Restore or set renamed the corrupt files in ``store``, so that none stops a resumed run."""
    for file in store.list_weight_files():
        if not is_valid_archive(file.read_bytes()):
            renamed = file.replace(file.with_suffix(".damaged"))
            _warn_of_recovery(
                f"{file} is damaged. It is now {renamed.name}, and the search continues without it."
            )
    state = store.state
    if state.final_checkpoint and not store.has_weights(state.final_checkpoint.weights_name):
        state.final_checkpoint = None
    if not (best_model := state.best_model):
        return
    saved = store.read_model()
    has_model, has_weights = is_valid_archive(saved), store.has_weights(best_model.weights_name)
    if has_model and has_weights:
        return
    if not (has_model or has_weights):
        raise FormatError(
            f"{store.model_file} and its copy among the weights are both damaged or missing. "
            "Put either back, or choose another directory."
        )
    from evolution.train.model import build_inference_model, extract_weights
    from evolution.train.serialization import from_bytes, load_core_model, to_bytes

    plan = study.breeder.lower(study.get_trial(best_model.trial).genome)
    table = store.contract.table
    if has_model:
        core = (load_core_model if table else from_bytes)(saved, plan.custom_classes)
        store.write_weights(best_model.weights_name, extract_weights(core, plan))
    else:
        trained = ModelState(plan, store.load_weights(best_model.weights_name), best_model.steps)
        store.write_model(to_bytes(build_inference_model(trained, plan.custom_classes, table)))
        if saved:
            _warn_of_recovery(
                f"{store.model_file} was damaged, and has been made again from its weights."
            )


def _warn_of_recovery(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
