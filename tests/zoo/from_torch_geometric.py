"""Graph networks, on batches in which the numbers of graphs, nodes and edges all vary."""

import torch
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, Data

from tests.zoo import models


def graphs(n):
    def graph(nodes):
        edges = torch.randint(nodes, (2, 2 * nodes))
        return Data(torch.randn(nodes, 4), edges, edge_type=torch.randint(2, (2 * nodes,)))

    return Batch.from_data_list([graph(nodes) for nodes in (n - 8, 5, 3, 2)[: 3 + n % 2]])


class Classifier(nn.Module):
    """A layer that is given these attributes of the batch, then a mean over each graph."""

    def __init__(self, layer, *attributes):
        super().__init__()
        self.layer, self.attributes = layer, ("x", "edge_index", *attributes)

    def forward(self, batch):
        nodes = self.layer(*(batch[name] for name in self.attributes))
        return gnn.global_mean_pool(nodes.tanh(), batch.batch)


class TopK(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.layer = gnn.TopKPooling(4), gnn.GraphConv(4, 3)

    def forward(self, batch):
        x, edges, _, graph, *_ = self.pool(batch.x, batch.edge_index, batch=batch.batch)
        return gnn.global_max_pool(self.layer(x, edges), graph)


def pna():
    degrees = torch.tensor([1, 3, 3, 2])
    return Classifier(gnn.PNAConv(4, 3, ["mean", "max", "std"], ["amplification"], degrees))


for name, make in {
    "gcn": lambda: Classifier(gnn.GCN(4, 3, 1)),
    "graphsage": lambda: Classifier(gnn.GraphSAGE(4, 3, 1)),
    "gat": lambda: Classifier(gnn.GAT(4, 4, 1, heads=2)),
    "gin": lambda: Classifier(gnn.GIN(4, 3, 1)),
    "edge_cnn": lambda: Classifier(gnn.EdgeCNN(4, 3, 1)),
    "graph_transformer": lambda: Classifier(gnn.TransformerConv(4, 3, heads=2)),
    "chebnet": lambda: Classifier(gnn.ChebConv(4, 3, 2)),
    "rgcn": lambda: Classifier(gnn.RGCNConv(4, 3, 2), "edge_type"),
    "gated_graph": lambda: Classifier(gnn.GatedGraphConv(4, 1)),
    "pna": pna,
    "top_k_pooling": TopK,
}.items():
    models.add("torch_geometric", name, make, graphs)
