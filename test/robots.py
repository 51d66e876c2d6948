"""A simulated robot that drives the nodes over DDS on loopback."""

import itertools
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import rclpy
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from recordings import CAMERA, head

from lifelong_depth_ros.nodes import demo
from lifelong_depth_ros.nodes.client import Client
from lifelong_depth_ros.nodes.conversions import make
from lifelong_depth_ros.nodes.launching import node_process, stay_on_this_machine
from lifelong_depth_ros.nodes.running import ros
from lifelong_depth_ros.sensors import messages

NAMESPACES = (f"/robot{number}" for number in itertools.count())


class Robot(Client):
    def __init__(self, node, store):
        super().__init__(node)
        self.store, self.processes = store, {}
        self.diagnostics = self.listen("/diagnostics", "diagnostic_msgs/msg/DiagnosticArray", 20)

    def send(self, image, stamp, camera=CAMERA):
        header = head(stamp, make=make)
        if camera:
            self.publish("camera_info", messages.camera_info(make, header, camera))
        self.publish("image", messages.image(make, header, image, "rgb8"))

    def look(self, place="warehouse"):
        return self.ask(partial(demo.send, self, place, 1000))

    def set(self, node, name, value):
        parameters = [Parameter(name, value=value).to_parameter_msg()]
        return self.call(f"{node}/set_parameters", SetParameters, parameters=parameters).results[0]

    def keep_sending(self, send, done, what):
        for step in range(1200):
            send(step)
            if self.spin_until(done, 0.1):
                return
        raise AssertionError(f"never came: {what}")

    def diagnosis(self, words, send=lambda step: None):
        def found():
            mine = self.node.get_namespace()[1:] + "/"
            statuses = (
                s for array in self.diagnostics for s in array.status if s.name.startswith(mine)
            )
            return next((status for status in statuses if words in status.message), None)

        self.diagnostics.clear()
        self.keep_sending(send, found, words)
        return found()


@pytest.fixture(scope="module", autouse=True)
def ros_context():
    stay_on_this_machine()
    with ros([]):
        yield


@contextmanager
def running(store, remaps=(), **programs):
    namespace, log = next(NAMESPACES), store.parent / "nodes.log"
    robot = Robot(rclpy.create_node("robot", namespace=namespace), store)
    try:
        with ExitStack() as stack:
            for program, parameters in programs.items():
                process = node_process(
                    program,
                    {"store": str(store), **parameters},
                    log,
                    [f"__ns:={namespace}", *remaps],
                )
                robot.processes[program] = stack.enter_context(process)
            yield robot
    finally:
        robot.node.destroy_node()
        print(log.read_text())
    assert [process.returncode for process in robot.processes.values()] == [0] * len(programs)
    assert "Traceback" not in log.read_text() and "Unexpected" not in log.read_text()
