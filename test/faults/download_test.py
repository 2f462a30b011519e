import socket

import keras

from examples import cifar10


def test_cifar10_download_has_no_read_timeout_and_is_channels_last(monkeypatch):
    def get_download_settings():
        return socket.getdefaulttimeout(), keras.config.image_data_format()

    monkeypatch.setattr("keras.datasets.cifar10.load_data", get_download_settings)
    keras.config.set_image_data_format("channels_first")
    try:
        assert cifar10.download_dataset() == (None, "channels_last")
    finally:
        keras.config.set_image_data_format("channels_last")
