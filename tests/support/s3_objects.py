"""Direct access to moto's objects, for setup and assertions that need no HTTP request."""


def get_backend():
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    return s3_backends[DEFAULT_ACCOUNT_ID]["aws"]


def put_object(url, key, content):
    get_backend().put_object(url.removeprefix("s3://"), key, content)


def read_objects(url):
    objects = get_backend().get_bucket(url.removeprefix("s3://")).keys
    return {key: objects[key].value for key in objects if not key.endswith("/")}
