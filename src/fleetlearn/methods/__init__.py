"""The built-in methods, one to a file."""

from fleetlearn.methods.cached_dfl import CachedDfl
from fleetlearn.methods.centralised import Centralised
from fleetlearn.methods.convoy import Convoy
from fleetlearn.methods.dfl_dds import DflDds
from fleetlearn.methods.edge import Edge
from fleetlearn.methods.fedavg import FedAvg
from fleetlearn.methods.good import Good
from fleetlearn.methods.gossip import Gossip
from fleetlearn.methods.lbchat import LbChat
from fleetlearn.methods.local import Local
from fleetlearn.methods.powerloss import Powerloss
from fleetlearn.methods.proxskip import ProxSkip
from fleetlearn.methods.rsu_l import RsuL
from fleetlearn.methods.sco import Sco
from fleetlearn.node import Method

BUILT_IN: dict[str, type[Method]] = {
    "local": Local,
    "centralised": Centralised,
    "fedavg": FedAvg,
    "gossip": Gossip,
    "sco": Sco,
    "lbchat": LbChat,
    "proxskip": ProxSkip,
    "rsu-l": RsuL,
    "dfl-dds": DflDds,
    "powerloss": Powerloss,
    "cached-dfl": CachedDfl,
    "edge": Edge,
    "good": Good,
    "convoy": Convoy,
}
