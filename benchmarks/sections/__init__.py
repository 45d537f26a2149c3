"""Each section has `run(options)`, which returns plain data, and `tables(data)`, which presents it."""

from benchmarks.sections import (
    advantages,
    concurrent,
    costs,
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
    release,
    reserving,
    s3,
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
        throughput,
        fairness,
        s3,
        concurrent,
        costs,
        wakeup,
        producers,
        release,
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
