# Docker's containers: the time that a start gains, and traffic beside rules in DOCKER-USER.
# With a line like `CROWD=100` before this text, it instead starts that many containers at once.
# It changes the firewall and systemd's units, so it runs only in a throw-away guest. See docs/performance.md.
: "${ROUNDS:=5}" "${CROWD:=0}" "${SUBNETS:=100}" "${SECONDS_EACH:=0.2}"
if [ "$(hostname)" != guest ] || [ ! -e /usr/local/lib/guest_agent.py ]; then
    echo "run this through tests/guest/run_in_guest.py" >&2
    exit 2
fi
cd "$(mktemp -d)"
HOST=192.0.2.1 FRIEND=192.0.2.10 STRANGER=192.0.2.99
HOST6=2001:db8::1 FRIEND6=2001:db8::10 STRANGER6=2001:db8::99
ALLOWED="$(for n in $(seq 3 "$SUBNETS"); do printf '10.%d.%d.0/24 ' $((n / 100)) $((n % 100 * 2)); done)$FRIEND $FRIEND6"

cat >server.py <<'END'
import socket
listener = socket.create_server(("", 80), backlog=1024)
while True:
    with listener.accept()[0] as connection:
        while connection.recv(1 << 20):
            pass
END
cat >client.py <<'END'
"""Prints MB/s on one connection, and then new connections a second."""
import socket, sys, time
host, port, friend, stranger, is_filtered, seconds = sys.argv[1:]
def connect(source, patience=30):
    return socket.create_connection((host, int(port)), patience, (source, 0))
def finish(sock):
    sock.shutdown(socket.SHUT_WR)
    sock.recv(1)
    sock.close()
def rate(step, end=lambda: None):
    began, count = time.monotonic(), 0
    while time.monotonic() < began + float(seconds):
        step()
        count += 1
    end()
    return count / (time.monotonic() - began)
try:
    finish(connect(stranger, 0.5))
    assert is_filtered == "no", "the stranger got in"
except TimeoutError:
    assert is_filtered == "yes", "the stranger was dropped"
stream, block = connect(friend), bytes(1 << 16)
print(rate(lambda: stream.sendall(block), lambda: finish(stream)) * len(block) / 1e6, rate(lambda: finish(connect(friend))))
END

cat >crowd.py <<'END'
"""Does one thing to many containers at once. Docker's own client would take longer to start than they do."""
import collections, concurrent.futures, contextlib, http.client, json, socket, sys
verb, count, *words = sys.argv[1:]
def post(path, body=None):
    connection = http.client.HTTPConnection("docker")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.connect("/run/docker.sock")
        connection.request("POST", f"/containers/{path}", body and json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        return "done" if response.status < 300 else f"failed with {response.read()[-100:]}"
def create(n):
    ports = {"80/tcp": [{"HostPort": str(9000 + n)}]}
    body = {"Image": "tiny", "Cmd": ["/busybox", "httpd", "-f"], "Labels": {"alfwrapper.allow": words[0]}}
    return post(f"create?name=crowd{n}", {**body, "ExposedPorts": {"80/tcp": {}}, "HostConfig": {"PortBindings": ports}})
def start(n):
    return post(f"crowd{n}/start")
def stop(n):
    return post(f"crowd{n}/stop?t=0")
def visit(n):
    with contextlib.suppress(OSError), socket.create_connection((words[0], 9000 + n), 3, (words[1], 0)) as sock:
        sock.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return "served" if sock.recv(4) == b"HTTP" else "closed"
    return "not served"
with concurrent.futures.ThreadPoolExecutor(int(count)) as pool:
    outcomes = collections.Counter(pool.map(globals()[verb], range(int(count))))
print(", ".join(f"{number} {outcome}" for outcome, number in outcomes.items()))
END

settle() { while systemctl list-jobs | grep -q alfwrapper; do sleep 0.5; done; }
since() { awk "BEGIN { print $EPOCHREALTIME - $1 }"; }
summary() { # The median and the range of a column.
    cut -d' ' -f"${2:-1}" "$1" | sort -g | awk '{ v[NR] = $1 } END { printf "%.2f (%.2f to %.2f)", v[int((NR + 1) / 2)], v[1], v[NR] }'
}
far() { nsenter --net=/run/netns/far "$@"; }
create() { docker create --stop-signal KILL --name "$@" >/dev/null; }
time_starts() {
    for _ in $(seq "$ROUNDS"); do
        began=$EPOCHREALTIME
        docker start "$1" >/dev/null
        since "$began"
        settle
        docker stop "$1" >/dev/null
    done >times
    echo "start, $2: $(summary times) s"
}
crowd() { far python3 -IS crowd.py "$1" "$CROWD" "${@:2}"; }
start_crowd() {
    began=$EPOCHREALTIME
    echo "$CROWD starts at once, $1: $(crowd start) after $(since "$began") s"
    settle
    echo "  no hook runs after $(since "$began") s"
    for client in "$HOST $FRIEND" "$HOST6 $FRIEND6" "$HOST $STRANGER" "$HOST6 $STRANGER6"; do
        echo "  ${client#* }: $(crowd visit $client)"
    done
}
measure() { far python3 -IS client.py $HOST "$2" $FRIEND $STRANGER "$3" "$SECONDS_EACH" >>"$1"; }
user_rules() { printf '%s\n' '*filter' ':DOCKER-USER - [0:0]' "$@" COMMIT | iptables-restore --noflush; }

ip netns add far
ip link add near type veth peer name far netns far
ip address add $HOST/24 dev near
ip link set near up
ip -n far address add $FRIEND/24 dev far
ip -n far address add $STRANGER/24 dev far
ip address add $HOST6/64 dev near nodad
ip -n far address add $FRIEND6/64 dev far nodad
ip -n far address add $STRANGER6/64 dev far nodad
ip -n far link set far up
systemctl start docker.service
tar -C /usr/bin -c busybox | docker import - tiny >/dev/null

if [ "$CROWD" -gt 0 ]; then
    crowd create "$ALLOWED" >/dev/null
    start_crowd "without alfwrapper"
    crowd stop >/dev/null
    alfwrapper protect --containers >/dev/null
    start_crowd "with $SUBNETS subnets each"
    exit
fi

# The same command on real hardware tells how the guest's clock compares with it.
for _ in $(seq "$ROUNDS"); do
    began=$EPOCHREALTIME
    alfwrapper attach --help >/dev/null
    since "$began"
done >times
echo "alfwrapper attach --help: $(summary times) s"

label=(--label "alfwrapper.allow=$ALLOWED")
create bare -p 8001:80 tiny /busybox sleep 9999
create labelled -p 8002:80 "${label[@]}" tiny /busybox sleep 9999
time_starts bare "without alfwrapper"
alfwrapper protect --containers >/dev/null
time_starts bare "a container without rules"
time_starts labelled "a container with $SUBNETS subnets"

python=(-v /usr:/usr:ro -v /lib:/lib:ro -v /lib64:/lib64:ro -v "$PWD:/here:ro" tiny /usr/bin/python3 -IS /here/server.py)
create open -p 8003:80 "${python[@]}"
create filtered -p 8004:80 "${label[@]}" "${python[@]}"
docker start open filtered >/dev/null
settle
for name in open filtered; do
    timeout 120 sh -c "until docker exec $name /busybox netstat -ltn | grep -q :80; do sleep 1; done"
done
chain=("-A DOCKER-USER -m conntrack --ctstate ESTABLISHED,RELATED -j RETURN")
for subnet in ${ALLOWED% *}; do chain+=("-A DOCKER-USER -i near -s $subnet -j RETURN"); done
for _ in $(seq "$ROUNDS"); do
    measure unfiltered 8003 no
    measure alfwrapper 8004 yes
    user_rules "${chain[@]}" "-A DOCKER-USER -i near -j DROP"
    measure DOCKER-USER 8003 yes
    user_rules
done
for name in unfiltered alfwrapper DOCKER-USER; do
    echo "$name: established $(summary $name 1) MB/s, new connections $(summary $name 2) a second"
done
