"""Sign-up, login and sessions. A function that takes a password runs Argon2, outside any transaction."""

import hashlib
import hmac
import re
import secrets
import unicodedata
from functools import cache

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError

from calibd.daemon.crowd.context import Crowd, CrowdError
from calibd.store import crowds
from calibd.store.connection.sql import Sql
from calibd.store.crowds import Account
from calibd.store.times import DAY

SESSION_LIFETIME = 60 * DAY
MIN_PASSWORD_LENGTH, MAX_PASSWORD_LENGTH = 8, 200

_HASHER = PasswordHasher(time_cost=2, memory_cost=19 * 1024, parallelism=1)  # OWASP's parameters for Argon2id
_USERNAME = re.compile(r"[^\W_][\w.-]{1,29}")
_PSEUDONYM_PREFIX = "member-"


def normalize_username(username: str) -> str:
    return unicodedata.normalize("NFKC", username).strip().casefold()


def hash_password(password: str) -> str:
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise CrowdError(f"A password has {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH} characters.")
    return _HASHER.hash(password)


@cache
def _get_dummy_hash() -> str:
    return _HASHER.hash(secrets.token_urlsafe())


def _verify_password(account: Account | None, password: str) -> bool:
    """Return whether `password` is the account's. An unknown account takes as long as a known one."""
    try:
        return _HASHER.verify((account and account.password_hash) or _get_dummy_hash(), password)
    except VerificationError:
        return False


def hash_session_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def start_session(sql: Sql, crowd: Crowd, account: Account) -> str:
    """Return a new session's token. The store has only its hash, so a backup opens no session."""
    token, now = secrets.token_urlsafe(32), crowd.clock()
    crowds.insert_session(
        sql, crowd.name, account.id, hash_session_token(token), now=now, expires_at=now + SESSION_LIFETIME
    )
    return token


def find_session_account(sql: Sql, crowd: Crowd, token: str) -> Account | None:
    return crowds.find_session_account(sql, crowd.name, hash_session_token(token), crowd.clock())


def check_invite_code(crowd: Crowd, invite_code: str) -> None:
    expected = crowd.settings.invite_code
    if expected and not hmac.compare_digest(
        invite_code.strip().encode(), expected.get_secret_value().encode()
    ):
        raise CrowdError("That is not this crowd's invite code. Ask the organiser for it.", 403)


def create_account(sql: Sql, crowd: Crowd, username: str, password_hash: str, *, is_expert: bool) -> Account:
    """Insert an account with a random pseudonym. `username` must be normalized."""
    accounts = crowds.list_accounts(sql, crowd.name)
    if any(account.username == username for account in accounts):
        raise CrowdError("That username is taken. Choose another.", 409)
    if sum(account.is_active for account in accounts) >= crowd.settings.max_participants:
        raise CrowdError("This crowd is full. Ask the organiser to raise max_participants.", 403)
    pseudonyms = {account.pseudonym for account in accounts}
    while (pseudonym := _PSEUDONYM_PREFIX + secrets.token_hex(3)) in pseudonyms:
        pass
    return crowds.insert_account(
        sql,
        crowd.name,
        username=username,
        pseudonym=pseudonym,
        password_hash=password_hash,
        is_expert=is_expert,
        now=crowd.clock(),
    )


def sign_up(crowd: Crowd, username: str, password: str, *, is_expert: bool) -> str:
    """Create an account, and return its session token. The caller checks the invite code."""
    username = normalize_username(username)
    if not _USERNAME.fullmatch(username):
        raise CrowdError("A username has 2 to 30 letters, digits, dots, dashes and underscores.")
    if username.startswith(_PSEUDONYM_PREFIX):
        raise CrowdError(f'Names that start with "{_PSEUDONYM_PREFIX}" are pseudonyms. Choose another.')
    password_hash = hash_password(password)
    with crowd.database.write() as sql:
        return start_session(
            sql, crowd, create_account(sql, crowd, username, password_hash, is_expert=is_expert)
        )


def _require_unchanged(sql: Sql, crowd: Crowd, account: Account) -> None:
    """Refuse if `account` was reset, disabled or deleted while Argon2 ran."""
    if crowds.find_account(sql, crowd.name, account.username or "") != account:
        raise CrowdError("The account has just changed. Log in again.", 409)


def log_in(crowd: Crowd, username: str, password: str) -> str:
    """Return a new session's token."""
    username = normalize_username(username)
    with crowd.database.read() as sql:
        account = crowds.find_account(sql, crowd.name, username) if _USERNAME.fullmatch(username) else None
    if not _verify_password(account, password) or account is None:
        raise CrowdError("The username or the password is wrong. The organiser can reset a password.", 401)
    if not account.is_active:
        raise CrowdError("The organiser has disabled this account.", 403)
    with crowd.database.write() as sql:
        _require_unchanged(sql, crowd, account)
        return start_session(sql, crowd, account)


def log_out(crowd: Crowd, token: str) -> None:
    with crowd.database.write() as sql:
        crowds.delete_session(sql, hash_session_token(token))


def _require_password(account: Account, password: str) -> None:
    if not _verify_password(account, password):
        raise CrowdError("The current password is wrong.", 403)


def change_password(crowd: Crowd, account: Account, password: str, new_password: str) -> str:
    """End the account's sessions, and return a new session's token."""
    _require_password(account, password)
    password_hash = hash_password(new_password)
    with crowd.database.write() as sql:
        _require_unchanged(sql, crowd, account)
        crowds.set_password_hash(sql, account.id, password_hash)
        return start_session(sql, crowd, account)


def delete_account(crowd: Crowd, account: Account, password: str) -> None:
    """Erase the username and the password hash. The forecasts remain, under the pseudonym."""
    _require_password(account, password)
    with crowd.database.write() as sql:
        crowds.erase_account(sql, account.id)
    crowds.truncate_write_ahead_log(crowd.database)


def _require_account(sql: Sql, crowd: Crowd, username: str) -> Account:
    account = crowds.find_account(sql, crowd.name, username) if _USERNAME.fullmatch(username) else None
    if account is None:
        raise CrowdError("There is no account with that username.", 404)
    return account


def reset_password(crowd: Crowd, username: str) -> str:
    """Give the account a random password, end its sessions, and return the password."""
    password = secrets.token_urlsafe(9)
    password_hash = hash_password(password)
    with crowd.database.write() as sql:
        crowds.set_password_hash(sql, _require_account(sql, crowd, username).id, password_hash)
    return password


def set_disabled(crowd: Crowd, username: str, is_disabled: bool) -> None:
    with crowd.database.write() as sql:
        account = _require_account(sql, crowd, username)
        disabled_at = account.disabled_at or crowd.clock()
        crowds.set_disabled_time(sql, account.id, disabled_at if is_disabled else None)


def erase_account(crowd: Crowd, username: str) -> None:
    """Delete an account for the organiser, such as that of a participant who has lost the password."""
    with crowd.database.write() as sql:
        crowds.erase_account(sql, _require_account(sql, crowd, username).id)
    crowds.truncate_write_ahead_log(crowd.database)
