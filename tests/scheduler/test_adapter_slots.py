from tests.scheduler.simulation import Adapter, Simulation

A, B, C = map(Adapter, (b"a", b"b", b"c"))


def loads(simulation):
    return [adapter for plan in simulation.plans for adapter in plan.adapter_loads.values()]


def test_the_least_recently_used_adapter_leaves():
    simulation = Simulation(adapter_slots=2)
    for adapter in (A, B, A, C, A, B):
        simulation.complete([0, 1], adapter=adapter)
    assert loads(simulation) == [A, B, C, B]


def test_requests_that_share_an_adapter_or_have_none_pass_one_that_waits():
    simulation = Simulation(adapter_slots=1)
    sequences = [simulation.add([0], 3, adapter=adapter) for adapter in (A, B, A, None, B)]
    assert list(simulation.step()) == [sequences[0], sequences[2], sequences[3]]
    simulation.run()
    assert loads(simulation) == [A, B]


def test_steady_traffic_for_one_adapter_does_not_starve_another():
    simulation = Simulation(adapter_slots=1)
    simulation.add([0], 5, adapter=A)
    other = simulation.add([0], 1, adapter=B)
    for _ in range(15):
        simulation.add([0], 5, adapter=A)
        simulation.step()
    assert other.finish_reason == "length"


def test_a_waiter_that_leaves_holds_up_no_one():
    simulation = Simulation(adapter_slots=1)
    simulation.add([0], 99, adapter=A)
    waiter = simulation.add([0], 1, adapter=B)
    simulation.step()
    later = simulation.add([0], 1, adapter=A)
    assert later not in simulation.step()
    simulation.scheduler.finish(waiter, "abort")
    assert later in simulation.step()


def test_a_request_of_many_samples_gives_its_slot_to_a_newcomer():
    simulation = Simulation(rows=4, adapter_slots=1)
    many = simulation.add_samples([0], range(200), 9, adapter=A, stop_token_ids=frozenset([0]))
    simulation.step()
    newcomer = simulation.add([1], adapter=B)
    while newcomer not in simulation.step():
        pass
    assert sum(sequence.finish_reason is not None for sequence in many) <= 24
