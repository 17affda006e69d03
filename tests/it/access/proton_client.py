"""A Qpid Proton client on loopback, which prints what happens to it.

Arguments: PORT USER PASSWORD CA, then `send ADDRESS BODY` or `receive ADDRESS...`. An empty USER is
anonymous, and an empty CA is no TLS. A receiver prints `ready` once its links are attached or
refused, and ends at a message that holds `the end`.
"""

import sys

from proton import ConnectionException, LinkException, Message, SSLDomain, Timeout
from proton.utils import BlockingConnection, SendException

PATIENCE = 60


def connect(port, user, password, ca):
    options = {"allowed_mechs": "ANONYMOUS"}
    if user:
        options = {"allowed_mechs": "PLAIN", "user": user, "password": password}
    if not ca:
        url = f"amqp://127.0.0.1:{port}"
        return BlockingConnection(url, PATIENCE, allow_insecure_mechs=True, **options)
    domain = SSLDomain(SSLDomain.MODE_CLIENT)
    domain.set_trusted_ca_db(ca)
    domain.set_peer_authentication(SSLDomain.VERIFY_PEER_NAME)
    url = f"amqps://127.0.0.1:{port}"
    return BlockingConnection(url, PATIENCE, ssl_domain=domain, sni="localhost", **options)


def send(connection, address, body):
    connection.create_sender(address).send(Message(body=body.encode(), inferred=True))
    print("accepted")


def receive(connection, *addresses):
    receivers = []
    for address in addresses:
        try:
            receivers.append(connection.create_receiver(address, credit=100))
        except LinkException as error:
            print("refused:", error)
    print("ready", flush=True)
    while receivers:
        connection.wait(lambda: any(receiver.fetcher.has_message for receiver in receivers))
        for receiver in receivers:
            while receiver.fetcher.has_message:
                body = receiver.receive().body
                text = body if isinstance(body, str) else bytes(body).decode()
                print(text, flush=True)
                if "the end" in text:
                    return


def main():
    action, *arguments = sys.argv[5:]
    try:
        connection = connect(*sys.argv[1:5])
        {"send": send, "receive": receive}[action](connection, *arguments)
        connection.close()
    except Timeout:
        raise
    except (ConnectionException, LinkException, SendException) as error:
        print("refused:", error)


main()
