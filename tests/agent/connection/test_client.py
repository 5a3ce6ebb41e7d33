"""How a real agent treats the frames that a scripted server sends."""


def test_frames_that_have_no_handler_are_ignored(new_worker):
    worker = new_worker.start()
    for frame in ('{"type":"FromTheFuture"}', '{"type":"Journal"}', bytes(20)):
        worker.socket.send(frame)
    assert (worker.run("echo ran")[1], len(worker.hellos)) == ("ran\n", 1)


def test_a_malformed_frame_makes_the_agent_reconnect(new_worker):
    worker = new_worker.start()
    worker.socket.send("not JSON")
    worker.wait_for(lambda: len(worker.hellos) == 2)
    assert worker.run("echo ran")[1] == "ran\n"
