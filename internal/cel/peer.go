package cel

import (
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"

	"github.com/sendling/sendling/internal/istio/peer"
)

// peerValue is an Istio peer as a map, with its additional labels in another under "labels".
func peerValue(text peer.Text) ref.Val {
	p := text.Peer()
	fields, labels := make(map[ref.Val]ref.Val), make(map[ref.Val]ref.Val)
	for name, value := range p.Fields() {
		fields[types.String(name)] = types.String(value)
	}
	for name, value := range p.Labels() {
		labels[types.String(name)] = types.String(value)
	}
	if len(labels) > 0 {
		fields[types.String("labels")] = types.NewRefValMap(types.DefaultTypeAdapter, labels)
	}
	return types.NewRefValMap(types.DefaultTypeAdapter, fields)
}
