"""Speech that espeak-ng makes, and a client that sends it."""

import shutil
import subprocess
from functools import cache

import numpy as np

from tests.support.parts import unavailable
from tests.support.sounds import encoded
from tokenport.config.schema import Limits
from tokenport.media.sound import read_sound

ROUTE = "/v1/audio/transcriptions"
RATE = 16_000
# whisper-tiny mishears much of this voice, but not these words, even at 8 kHz.
SHORT = "Thank you for listening, and have a good evening."
GERMAN = "Guten Morgen. Ich habe heute keine Zeit, und das Wetter ist sehr schön."
LONG = (
    "Good morning, and welcome to the news. The weather will be cold and wet today. "
    "Many people will stay at home, and read a book or watch television. "
    "The government has announced a new plan for schools and hospitals. "
    "It will cost a lot of money, and it will take many years to finish. "
    "In other news, a small dog was found in the middle of the city last night. "
    "The police are looking for the family that lost it. "
    "Scientists have discovered a new kind of fish at the bottom of the ocean. "
    "They say that it can live for more than one hundred years. "
    "The football team won the game on Sunday, and the people were very happy. "
    "Next week they will travel to another country to play again. "
    "The price of food is going up, but the price of computers is going down. "
    "The train to the north will be late, because there is snow on the mountain. "
    "That is all for today. Thank you for listening, and have a good evening."
)


@cache
def spoken(text, voice="en-us"):
    """Return espeak-ng's WAV file, which is at 22,050 Hz and has no true length in its header."""
    if not shutil.which("espeak-ng"):
        unavailable("espeak-ng is not on the PATH")
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    return subprocess.run(command, capture_output=True, check=True).stdout


@cache
def samples_of(text, voice="en-us"):
    return read_sound(spoken(text, voice), "file", RATE, Limits()).samples


def exact_wav(samples):
    """Return a file that decodes to these very samples, so that a reference can hear the same."""
    return encoded([np.asarray(samples, "f4")], RATE, "wav", "pcm_f32le")


def send(gateway, file, **fields):
    return gateway.http.post(ROUTE, files={"file": ("sound", file)}, data=fields)


def transcribe(gateway, file, **fields):
    response = send(gateway, file, return_token_ids=True, include="logprobs", **fields)
    assert response.status_code == 200, response.text
    return response.json()
