"""Run the demo, monitored by the real Prometheus and Alertmanager with the configs in deploy/.

Only addresses, paths, timings and retention are changed; the rules are as shipped.
"""

import html
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
from contextlib import ExitStack
from email import message_from_bytes, policy

import requests
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from calibd.daemon.clock import system_clock
from calibd.store.connection.database import Database
from tests.support.daemons import ROOT
from tests.support.kinds import write_every_kind
from tests.support.servers import find_free_port, find_program, wait_for
from tests.support.webhook import Webhook

DEPLOY = ROOT / "deploy"
TOKEN, PASSWORD = "a-token-for-this-test", "a-password-for-this-test"
VARIABLES = {"$source": ".*", "$forecaster": ".*", "$target": ".*", "$__rate_interval": "1m"}


class Stack(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.emails = []
        self.addresses = {
            name: f"127.0.0.1:{find_free_port()}" for name in ("smtp", "calibd", "prometheus", "alertmanager")
        }

    def start(self):
        self.start_mail_server()
        (self.directory / "calibd_token").write_text(TOKEN)
        (self.directory / "smtp_password").write_text(PASSWORD)
        shutil.copy(DEPLOY / "prometheus/rules.yml", self.directory)
        for name in ("prometheus", "alertmanager"):
            text = (DEPLOY / name / f"{name}.yml").read_text().replace("/run/secrets", str(self.directory))
            text = text.partition("\nstorage:")[0]  # Debian's Prometheus takes retention only as a flag
            text = re.sub(
                r"\b(smtp|calibd|alertmanager)[.\w]*:\d+", lambda match: self.addresses[match[1]], text
            )
            (self.directory / f"{name}.yml").write_text(re.sub(r"(interval|wait): \d+m", r"\1: 1s", text))
        for check in (
            ("promtool", "check", "config", "prometheus.yml"),
            ("amtool", "check-config", "alertmanager.yml"),
        ):
            subprocess.run([find_program(check[0]), *check[1:]], cwd=self.directory, check=True)
        listen_flags = {name: f"--web.listen-address={address}" for name, address in self.addresses.items()}
        self.spawn(
            *(find_program("prometheus-alertmanager"), "--config.file=alertmanager.yml", "--storage.path=am"),
            *(listen_flags["alertmanager"], "--cluster.listen-address="),
        )
        self.spawn(
            find_program("prometheus"),
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=tsdb",
            listen_flags["prometheus"],
        )

        settings = (DEPLOY / "calibd/calibd.toml").read_text().partition("[sources")[0]
        webhook = self.enter_context(Webhook())
        (self.directory / "calibd.toml").write_text(f'{settings}[notify.team]\nurl = "{webhook.url}"\n')
        options = ("--config=calibd.toml", "--db=demo.db", f"--listen={self.addresses['calibd']}")
        demo = self.spawn(sys.executable, "-m", "calibd", "demo", *options, stdout=subprocess.PIPE)
        assert any(b"Still running" in line for line in demo.stdout)

    def start_mail_server(self):
        """Start an SMTP server that requires TLS and the password, as a real one does."""
        request_arguments = (
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
        )
        subject_arguments = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(
            [find_program("openssl"), *request_arguments.split(), *subject_arguments.split()],
            cwd=self.directory,
            check=True,
        )
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(self.directory / "cert.pem", self.directory / "key.pem")
        server = Controller(
            self,
            *("127.0.0.1", int(self.addresses["smtp"].partition(":")[2])),
            ready_timeout=60,
            tls_context=tls,
            require_starttls=True,
            auth_required=True,
            auth_exclude_mechanism=["LOGIN"],  # Alertmanager does not know aiosmtpd's prompts
            authenticator=lambda *arguments: AuthResult(success=arguments[-1].password == PASSWORD.encode()),
        )
        server.start()
        self.callback(server.stop)

    async def handle_DATA(self, server, session, envelope):
        self.emails.append(message_from_bytes(envelope.content, policy=policy.default))
        return "250 OK"

    def spawn(self, *command, **options):
        env = {
            "PYTHONPATH": str(ROOT),
            "CALIBD_TOKEN": TOKEN,
            "SSL_CERT_FILE": str(self.directory / "cert.pem"),
        }
        process = self.enter_context(
            subprocess.Popen(command, cwd=self.directory, env=os.environ | env, **options)
        )
        self.callback(process.kill)
        return process

    def query(self, expression):
        response = requests.get(
            f"http://{self.addresses['prometheus']}/api/v1/query", {"query": expression}, timeout=30
        )
        assert response.ok, (expression, response.text)
        return response.json()["data"]["result"]


def test_demo_drift_sends_email_and_every_panel_has_data(tmp_path):
    with Stack(tmp_path) as stack:
        stack.start()
        [email, *_] = wait_for(
            lambda: [email for email in stack.emails if "Miscalibrated" in email["Subject"]]
        )
        # One mail covers the incident: the early warning, and the critical alerts that have fired by then.
        subject = re.fullmatch(r"\[FIRING:\d\] (.*) on demo drifting", email["Subject"])
        assert {"Miscalibrated", "UpdatesDrift"} <= set(subject[1].split())
        text = html.unescape(email.get_body().get_content())
        assert re.search(
            r"On demo, monitor demo, forecaster drifting\. Forecasts are too high: .* \d+\.\d points", text
        ), text
        for annotation, expected in (("page_url", "drifting"), ("runbook_url", 'id="miscalibrated"')):
            url = re.search(rf"{annotation} = http://localhost:29417([^\s<]+)", text)[1]
            page = requests.get(f"http://{stack.addresses['calibd']}{url}", auth=("", TOKEN), timeout=30)
            assert (page.status_code, expected in page.text) == (200, True)
        fired = [series["metric"] for series in stack.query('max_over_time(ALERTS{alertstate="firing"}[1h])')]
        assert {labels.get("forecaster") for labels in fired} == {"drifting"}
        assert requests.get(f"http://{stack.addresses['calibd']}/metrics", timeout=30).status_code == 401

        # The demo has only binary and quantile forecasts.
        with Database(str(tmp_path / "demo.db")) as database:
            write_every_kind(database, system_clock())
        wait_for(lambda: stack.query('calibd_score_wis{source!="crowd"}'))
        dashboards = [json.loads(path.read_text()) for path in (DEPLOY / "grafana/dashboards").glob("*.json")]
        queries = [
            target["expr"]
            for dashboard in dashboards
            for panel in dashboard["panels"]
            for target in panel["targets"]
        ]
        for variable in (*dashboard["templating"]["list"] for dashboard in dashboards):
            if match := re.fullmatch(r"label_values\((.*), \w+\)", variable["query"]):
                queries.append(match[1])
        assert len(queries) > 40
        expanded_queries = [re.sub(r"\$\w+", lambda match: VARIABLES[match[0]], query) for query in queries]
        assert [query for query in expanded_queries if not stack.query(query)] == []
