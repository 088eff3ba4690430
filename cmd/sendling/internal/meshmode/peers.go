package meshmode

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/reflect/protoreflect"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
)

const peersVariable = "SENDLING_OUTSIDE_PEERS"

// peerEntry is an outside peer as its file has it.
type peerEntry struct {
	Destinations []string  `yaml:"destinations"`
	Ports        []uint16  `yaml:"ports"`
	Peer         string    `yaml:"peer"`
	Identities   []string  `yaml:"identities"`
	SNI          string    `yaml:"sni"`
	CA           string    `yaml:"ca"`
	Audience     string    `yaml:"audience"`
	Token        yaml.Node `yaml:"token"`
}

type peer struct {
	peerEntry
	// Name starts the names of its sources, and Origin says where it was written.
	Name, Origin string
	CIDRs, Hosts []string
	// TokenSource is JSON, and empty if none is given.
	TokenSource string
}

func (e *environment) outsidePeers(t token, mark uint32) (all []peer) {
	if e.text(peersVariable) == "" {
		return nil
	}
	data, err := compile.ReadFile(e.text(peersVariable))
	if err != nil {
		e.fail(peersVariable, "it names no readable file", "give the path of a YAML file that lists peers")
		return nil
	}
	var file struct {
		Peers []peerEntry `yaml:"peers"`
	}
	if err := document.UnmarshalStrict(data, &file); err != nil {
		e.fail(peersVariable, err.Error(),
			"under peers, list entries with destinations, peer and identities, and optionally ports, sni, ca, and audience or token")
		return nil
	}
	if file.Peers == nil {
		// Traffic for the peers that a cut-off file once listed would go in plaintext.
		e.fail(peersVariable, "the file lists no peers", "list them under peers, or write peers: [] if there are none")
	}
	e.refuseBlankFields(data)
	for i, entry := range file.Peers {
		p := peer{peerEntry: entry, Name: fmt.Sprint("peer-", i), Origin: fmt.Sprintf("%s peers[%d]", peersVariable, i)}
		for _, destination := range entry.Destinations {
			if _, err := netip.ParseAddr(destination); err == nil || strings.Contains(destination, "/") {
				p.CIDRs = append(p.CIDRs, destination)
			} else {
				p.Hosts = append(p.Hosts, destination)
			}
		}
		if len(entry.Destinations) == 0 || entry.Peer == "" || len(entry.Identities) == 0 {
			e.fail(p.Origin, "the entry is not complete", "give destinations, peer and identities")
		}
		if entry.CA != "" && !exists(entry.CA) {
			e.fail(p.Origin, "ca names no file", "give the path of the peer's CA bundle")
		}
		switch {
		case entry.Audience != "" && !entry.Token.IsZero():
			e.fail(p.Origin, "audience and token each give a token", "keep one of them")
		case entry.Audience != "" && t.Endpoint == nil:
			e.fail(p.Origin, "audience needs an endpoint to ask", "set TOKEN_URL, or give a source as token")
		case !entry.Token.IsZero():
			if p.TokenSource, err = peerToken(&entry.Token, mark); err != nil {
				e.fail(p.Origin, "token is not a source: "+strings.ReplaceAll(err.Error(), "\n", "; "), "write it like {file: /run/peer-token}")
			}
		}
		all = append(all, p)
	}
	return all
}

// refuseBlankFields reports what a template with a missing variable leaves. Read as absent, a
// blank ca would choose other roots.
func (e *environment) refuseBlankFields(data []byte) {
	var file struct{ Peers []map[string]yaml.Node }
	_ = document.Unmarshal(data, &file) // It has been read once.
	for i, entry := range file.Peers {
		for _, field := range slices.Sorted(maps.Keys(entry)) {
			if value := entry[field]; value.Kind == yaml.ScalarNode && value.Value == "" {
				e.fail(fmt.Sprintf("%s peers[%d]", peersVariable, i), field+" is blank", "give it a value, or remove it")
			}
		}
	}
}

func peerToken(written *yaml.Node, mark uint32) (string, error) {
	text, err := yaml.Marshal(written)
	if err != nil {
		return "", err
	}
	source := new(secretsv1.Source)
	doc, err := document.Decode("token", text, source)
	if err != nil {
		return "", err
	}
	if err := doc.Err(); err != nil {
		return "", err
	}
	// One peer's outage must not keep the mesh from starting.
	source.Optional = true
	if mark != 0 {
		markConnections(source.ProtoReflect(), mark)
	}
	if text, err = (protojson.MarshalOptions{UseProtoNames: true}).Marshal(source); err != nil {
		return "", err
	}
	var line bytes.Buffer
	err = json.Compact(&line, text)
	return line.String(), err
}

// markConnections gives the mark to each connection in a source that has none of its own.
func markConnections(msg protoreflect.Message, mark uint32) {
	api, isAPI := msg.Interface().(*secretsv1.KubernetesApi)
	// A kubeconfig, like the Pod's own account, takes the place of the connection.
	if field := msg.Descriptor().Fields().ByName("connection"); field != nil && (!isAPI || api.GetUrl() != "") {
		if conn, ok := msg.Mutable(field).Message().Interface().(*secretsv1.Connection); ok && conn.GetPacketMark() == 0 && conn.GetCluster() == "" {
			conn.PacketMark = mark
		}
	}
	msg.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch {
		case field.Message() == nil || field.IsMap() && field.MapValue().Message() == nil:
		case field.IsMap():
			value.Map().Range(func(_ protoreflect.MapKey, entry protoreflect.Value) bool {
				markConnections(entry.Message(), mark)
				return true
			})
		case field.IsList():
			for i := range value.List().Len() {
				markConnections(value.List().Get(i).Message(), mark)
			}
		default:
			markConnections(value.Message(), mark)
		}
		return true
	})
}
