"""What an abstract trace of a user's function shows. Nothing here compiles or runs anything."""

from jaxpar._tracing._changes import changes
from jaxpar._tracing._facts import Crossing, Fact, Kind, Trait, frames_of, merged
from jaxpar._tracing._flow import AVERAGED, GATHERED, INDEX, STATISTIC, SUMMED, VALID, Flow
from jaxpar._tracing._generators import definition_of, frozen_draw, without_draws
from jaxpar._tracing._sites import KnownSites, Recorder, Site
