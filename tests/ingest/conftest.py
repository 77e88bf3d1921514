import pytest

from mldpfs.external.reader import ExternalFileReader


@pytest.fixture
def reads(monkeypatch):
    """The URL of each read of a source."""
    urls, read = [], ExternalFileReader.read_into

    def record_read(self, file, start, into):
        urls.append(file.url)
        return read(self, file, start, into)

    monkeypatch.setattr(ExternalFileReader, "read_into", record_read)
    return urls


@pytest.fixture
def bucket(minio, s3_store):
    """Puts objects under a fresh prefix, `bucket.url`."""

    class Bucket:
        url = f"{s3_store}-source"
        client, prefix = minio.create_client(), url.split("/", 3)[3]

        def put(self, files):
            for path, content in files.items():
                self.client.put_object(Bucket=minio.bucket, Key=f"{self.prefix}/{path}", Body=content)

        def delete(self, path):
            self.client.delete_object(Bucket=minio.bucket, Key=f"{self.prefix}/{path}")

    return Bucket()
