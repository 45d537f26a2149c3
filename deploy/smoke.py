"""Sends one batch through a deployment, each step under its own role, and leaves nothing behind.

Takes ROLLQ_URL, and the passwords that make-passwords prints. It uses tasks, which need no torch.
"""

import os
import secrets

from rollq import Admin, BufferConfig, Consumer, Producer


def login(role):
    return {"user": role, "password": os.environ[f"NATS_{role.upper()}_PASSWORD"], "timeout": 60}


name = f"smoke-{secrets.token_hex(4)}"
tasks = [{"number": number} for number in range(8)]
with Admin(**login("admin")) as admin:
    admin.create_buffer(BufferConfig(name=name, kind="task"))
    try:
        with Producer(name, **login("producer")) as producer:
            producer.write(tasks[:4])
            producer.publish(tasks[4:])
        with Consumer(name, wait=True, **login("consumer")) as consumer:
            received = [task.raw_task for task in consumer.read(len(tasks))]
    finally:
        admin.delete_buffer(name)
if received != tasks:
    raise SystemExit(f"sent {tasks}, but received {received}")
print(f"wrote, published and read back {len(tasks)} items")
