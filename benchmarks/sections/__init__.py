"""Each section has `run(options)`, which returns plain data, and `tables(data)`, which presents it."""

from benchmarks.sections import (
    advantages,
    concurrent,
    costs,
    counts,
    fairness,
    history,
    idle,
    limits,
    loading,
    memory,
    neighbours,
    pacing,
    prefetch,
    producers,
    reserving,
    s3,
    small,
    stage,
    steady,
    throughput,
    viewer,
    wakeup,
)

SECTIONS = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        limits,
        concurrent,
        throughput,
        fairness,
        s3,
        counts,
        costs,
        wakeup,
        producers,
        small,
        loading,
        history,
        neighbours,
        pacing,
        reserving,
        memory,
        idle,
        prefetch,
        steady,
        advantages,
        stage,
        viewer,
    )
}
