"""Each section has `run(options)`, which returns plain data, and `tables(data)`, which presents it."""

from benchmarks.sections import (
    advantages,
    history,
    idle,
    limits,
    memory,
    prefetch,
    producers,
    stage,
    steady,
    throughput,
    wakeup,
)

SECTIONS = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        limits,
        throughput,
        wakeup,
        producers,
        history,
        memory,
        idle,
        prefetch,
        steady,
        advantages,
        stage,
    )
}
