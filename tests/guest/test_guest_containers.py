"""Debian's own Docker and Podman. To save time, the two work side by side, and each test builds on the one before."""

import pytest
from guest_containers import (
    FAR,
    FRIEND,
    IMAGE,
    SERVER6,
    STRANGER,
    Web,
    assert_only_the_friend_gets_in,
    assert_visits,
    audit,
    set_up,
    together,
)
from guest_scene import INSIDE, PYTHON, SERVER, UNITS

pytestmark = [pytest.mark.needs("debian13"), pytest.mark.spoils_guest]  # Only that one has the runtimes.

WIKI = Web("docker", "wiki", 8080, ("172.30.0.80",))
BLOG = Web("podman", "blog", 8081, ("10.89.7.80", "fd00:7::80"))
# The clients of Docker's proxy have a private address by the time that they reach the container.
RULES = f"--allow private,{','.join(FRIEND)}"
ALWAYS, REPORT = "--restart always", "/var/tmp/siege"

SHOP = f"""
    services:
      web:
        image: {IMAGE}
        command: /busybox httpd -f -p 80
        ports: ["8090:80"]
        labels:
          alfwrapper.80.allow: any
      db:
        image: {IMAGE}
        command: /busybox httpd -f -p 5432
        ports: ["5432:5432"]
        networks: {{default: {{ipv4_address: 172.31.0.54}}}}
        labels:
          alfwrapper.allow: localhost
    networks:
      default:
        ipam: {{config: [{{subnet: 172.31.0.0/24}}]}}
"""


@pytest.fixture(scope="module")
def site(shared_scene):
    set_up(shared_scene)
    shared_scene.run(together(WIKI.command(ALWAYS), BLOG.command(ALWAYS)))
    return shared_scene


def published(client, port):
    return [f"{client[0]},{SERVER},{port}", f"{client[1]},{SERVER6},{port}"]


def fetches(web, url):
    """A command that succeeds if a web server answers that container."""
    return f"{web.runtime} exec {web.name} /busybox wget -T 20 -O - {url} 2>&1 | grep 404"


def test_ufw_alone_lets_a_stranger_reach_a_published_port(site):
    try:
        site.run("ufw --force enable")
        assert_visits(site, served=[f"{STRANGER[0]},{SERVER},8080"], dropped=[f"{STRANGER[0]},{SERVER},22"])
    finally:
        site.run("ufw disable")
    assert_visits(site, served=WIKI.ways(STRANGER) + BLOG.ways(STRANGER))


def test_protect_takes_effect_on_a_running_container(site):
    refused = site.run("alfwrapper protect --container wiki --port 8080 --allow any", check=False)
    assert refused.returncode == 2 and "write 80 in place of 8080" in refused.stderr
    assert "tcp:[::]:8080 to port 80" in site.output(f"alfwrapper protect --container wiki {RULES}")
    site.run(f"alfwrapper protect --container blog {RULES}")
    assert_only_the_friend_gets_in(site, WIKI, BLOG)


def test_a_stranger_never_gets_in_through_restarts_a_re_creation_and_a_reboot(site):
    ways = " ".join(WIKI.ways(STRANGER) + BLOG.ways(STRANGER))
    site.unit(
        "siege.service",
        f"""
        [Unit]
        Requires=far.service
        After=far.service
        Before=docker.service podman-restart.service
        [Service]
        Type=notify
        ExecStart={FAR} {PYTHON} {INSIDE}/siege.py {REPORT} {ways}
        """,
    )
    at_boot = "far.service siege.service docker.service podman-restart.service"
    site.file(f"{UNITS}/multi-user.target.d/containers.conf", f"[Unit]\nWants={at_boot}\n")
    site.run("systemctl start siege.service")
    for script in (
        together("docker restart wiki", "podman restart blog"),
        together(f"docker rm --force wiki; {WIKI.command(ALWAYS)}", BLOG.command(f"--replace {ALWAYS}")),
        "systemctl restart docker.service",
    ):
        site.run(script)
        assert_only_the_friend_gets_in(site, WIKI, BLOG)
    site.guest.reboot()
    assert_only_the_friend_gets_in(site, WIKI, BLOG)

    before, after = (line.split() for line in site.output(f"systemctl stop siege.service; cat {REPORT}").splitlines())
    assert (before[1:], after[1:]) == ([], [])
    assert min(int(before[0]), int(after[0])) > 50


def test_a_misspelt_label_stops_the_container(site):
    commands = [
        f"! {runtime} run --rm --name {runtime}-typo --network none --label alfwrapper.alow=any {IMAGE} /busybox true"
        for runtime in ("docker", "podman")
    ]
    site.run(together(*commands))
    said = site.output("journalctl --sync; journalctl --boot --output=cat --identifier=alfwrapper")
    for runtime in ("docker", "podman"):
        assert f"{runtime}-typo is not started: label alfwrapper.alow: there is no such rule" in said


def test_a_compose_project_works_from_its_labels_alone(site):
    site.file("/root/shop/compose.yaml", SHOP)
    site.run("cd /root/shop; docker compose up --detach")
    site.run(fetches(Web("docker", "shop-web-1", 8090, ()), "http://db:5432/"))
    database = [*published(STRANGER, 5432), f"{STRANGER[0]},172.31.0.54,5432"]
    assert_visits(site, served=published(STRANGER, 8090), dropped=database)


def test_a_closed_machine_closes_containers_without_rules(site):
    bare = Web("docker", "bare", 8060, ("172.30.0.60",))
    on_host = f"podman run --detach --name on-host --network host {IMAGE} /busybox httpd -f -p 8050"
    site.unit("outside.service", f"[Service]\nExecStart={FAR} busybox httpd -f -p 7000 -h /usr/share/misc\n")
    # As when a service starts it, whose cgroup then has the process that holds the published port.
    from_service = f"INVOCATION_ID=1 {Web('podman', 'plain', 8061, ('10.89.7.61', 'fd00:7::61')).command()}"
    site.run(f"systemctl start outside.service; {together(bare.command(), on_host, from_service)}")
    closed = bare.ways(FRIEND) + published(FRIEND, 8050)
    assert_visits(site, served=closed)

    said = site.output(f"alfwrapper protect --machine --force; alfwrapper deny machine {' '.join(STRANGER)}")
    assert all(f"--container {name} --add --port 80:tcp --allow any" in said for name in ("bare", "plain"))
    with_rules = said.partition("and for those of:")[2].splitlines()[0].split()
    assert "wiki" in with_rules and not [name for name in with_rules if name.startswith(("bare", "plain"))]
    served = WIKI.ways(FRIEND) + BLOG.ways(FRIEND) + published(FRIEND, 8090)
    assert_visits(site, served, dropped=closed + published(STRANGER, 8090))
    outside = fetches(bare, f"http://{FRIEND[0]}:7000/")
    site.run(together(fetches(WIKI, "http://bare/"), outside, fetches(BLOG, "http://blog.dns.podman/")))


def test_what_cannot_be_enforced_is_refused_and_audit_says_so(site):
    how = "--name loose --network none --label alfwrapper.allow=private"
    site.run(f"podman --cgroup-manager cgroupfs run --detach {how} {IMAGE} /busybox sleep 900")
    refused = site.run(f"alfwrapper protect --container loose {RULES}", check=False)
    assert refused.returncode == 2 and "no systemd scope" in refused.stderr

    found = audit(site)
    (problem,) = found["containers"]
    assert "loose: its rules cannot be enforced" in problem
    states = {(each["address"], each["container"]): each["state"] for each in found["listeners"] if each["container"]}
    names = {8080: "wiki", 8081: "blog", 8090: "shop-web-1", 5432: "shop-db-1", 8060: "bare", 8061: "plain"}
    assert states == {
        (f"tcp:{host}:{port}", name): "closed" if name in ("bare", "plain") else "filtered"
        for host in ("0.0.0.0", "[::]")
        for port, name in names.items()
    }


def test_a_pods_port_is_judged_by_the_member_that_listens(site):
    infra = f"--infra-name holder --infra-image {IMAGE} --infra-command '/busybox sleep 900'"
    site.run(f"podman pod create --name pod {infra} --network lan --publish 8084:80")
    label = f"--label alfwrapper.allow={FRIEND[1]}"
    site.run(f"podman run --detach --pod pod --name member {label} {IMAGE} /busybox httpd -f -p 80")
    unlisted, listed = published(FRIEND, 8084)
    assert_visits(site, served=[listed], dropped=[unlisted])
    for name in ("pod", "holder"):
        refused = site.run(f"alfwrapper protect --container {name} --allow any", check=False)
        assert refused.returncode == 2 and refused.stderr.endswith("instead: member\n")
    said = site.output(f"alfwrapper explain {FRIEND[1]} --port 8084")
    assert "the container member on tcp:[::]:8084" in said and "holder" not in said


def test_undo_opens_them_again(site):
    site.run("alfwrapper protect --undo --all")
    assert_visits(site, served=WIKI.ways(STRANGER) + BLOG.ways(STRANGER) + published(STRANGER, 5432))
    assert not site.output(f"find {UNITS} -name '*alfwrapper-containers*'")
