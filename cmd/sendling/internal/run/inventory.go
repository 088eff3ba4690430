package run

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/proto"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
)

const podFolder = "/var/run/secrets/kubernetes.io/serviceaccount"

// kind is a sort of thing that a source relies on.
type kind int

const (
	secretVariable kind = iota
	// publicVariable holds an address or a certificate.
	publicVariable
	secretFile
	publicFile
	program
	socket
	// server hands out a secret to whoever can reach it.
	server
)

// item is one thing that the proxy relies on.
type item struct {
	// owner is the secret's name or, if named is false, the field that gives a file.
	owner string
	named bool
	kind  kind
	// where is a variable's name, an absolute path, or a server's description.
	where string
	// isValue is true if the thing holds the owner's value, not something that it is made from.
	isValue bool
}

// inventory is all that a short file makes the proxy read, run or ask.
type inventory struct {
	items []item
	// placeholders holds the texts that entries give for their secrets.
	placeholders map[string]string
}

func (v *inventory) of(kinds ...kind) []item {
	return slices.DeleteFunc(slices.Clone(v.items), func(i item) bool { return !slices.Contains(kinds, i.kind) })
}

func (v *inventory) places(kinds ...kind) (places []string) {
	for _, i := range v.of(kinds...) {
		places = append(places, i.where)
	}
	return places
}

// finder adds the items of one message.
type finder struct {
	*inventory
	item
	directory string
	environ   environment
}

func takeInventory(file *egressv1.File, directory string, environ environment) *inventory {
	v := &inventory{placeholders: make(map[string]string)}
	// bundled holds the certificates whose text has their key too.
	bundled := make(map[*secretsv1.Source]bool)
	visit(file, func(path []string, msg proto.Message) {
		f := finder{inventory: v, item: item{owner: strings.Join(path, ".")}, directory: directory, environ: environ}
		if len(path) < 2 || path[0] != "secrets" {
			f.inFile(msg)
			return
		}
		below := path[2:]
		f.owner, f.named = path[1], true
		f.isValue = !slices.ContainsFunc(below, func(field string) bool { return field != "first_of" && field != "sources" })
		if pair, ok := msg.(*secretsv1.KeyPair); ok && pair.GetKey() == nil {
			bundled[pair.GetCert()] = true
		}
		if source, ok := msg.(*secretsv1.Source); ok {
			f.inSource(source, isPublic(below) && !bundled[source])
		} else {
			f.inSettings(msg)
		}
	})
	slices.SortStableFunc(v.items, func(a, b item) int {
		return cmp.Or(cmp.Compare(a.owner, b.owner), cmp.Compare(a.kind, b.kind), cmp.Compare(a.where, b.where))
	})
	v.items = slices.Compact(v.items)
	return v
}

// isPublic reports whether the source at the end of these fields gives certificates alone.
func isPublic(fields []string) bool {
	return len(fields) > 0 && slices.Contains([]string{"ca", "ca_bundle", "cert", "certificate"}, fields[len(fields)-1])
}

func (f finder) add(kind kind, where string) {
	if where == "" {
		return
	}
	if kind == secretFile || kind == publicFile || kind == socket {
		where = resolve(f.directory, where)
	}
	f.kind, f.where = kind, where
	f.items = append(f.items, f.item)
}

// implicit adds a variable that a source reads unasked, and returns its value.
func (f finder) implicit(kind kind, name string) string {
	value, _ := f.environ.lookup(name)
	if value != "" {
		f.isValue = false
		f.add(kind, name)
	}
	return value
}

func (f finder) inFile(msg proto.Message) {
	switch msg := msg.(type) {
	case *egressv1.File:
		f.add(publicFile, msg.GetClientCa())
	case *egressv1.Upstream:
		f.add(publicFile, msg.GetCa())
	case *egressv1.Hbone:
		f.add(publicFile, msg.GetCa())
	case *egressv1.Certificate:
		f.add(secretFile, cmp.Or(msg.GetKey(), msg.GetCert()))
		if msg.GetKey() != "" && msg.GetKey() != msg.GetCert() {
			f.add(publicFile, msg.GetCert())
		}
	case *egressv1.PlaceholderCredential:
		f.placeholders[msg.GetSecret()] = cmp.Or(f.placeholders[msg.GetSecret()], msg.GetText())
	}
}

func (f finder) inSource(source *secretsv1.Source, public bool) {
	if public {
		f.add(publicVariable, source.GetEnv())
		f.add(publicFile, source.GetFile())
	} else {
		f.add(secretVariable, source.GetEnv())
		f.add(secretFile, source.GetFile())
	}
}

func (f finder) inSettings(msg proto.Message) {
	f.isValue = false
	switch msg := msg.(type) {
	case *secretsv1.Command:
		f.inCommand(msg.GetRun())
	case *secretsv1.TokenUrl:
		if msg.GetBearer() == nil && len(msg.GetSecretHeaders()) == 0 && msg.GetConnection().GetClientCertificate() == nil {
			f.add(server, "its URL")
		}
	case *secretsv1.Google:
		f.implicit(publicVariable, "GCE_METADATA_HOST")
		f.add(server, "Google's metadata server")
	case *secretsv1.Azure:
		f.implicit(publicVariable, "IDENTITY_ENDPOINT")
		f.implicit(secretVariable, "IDENTITY_HEADER")
		f.add(server, "Azure's metadata server")
	case *secretsv1.IstioCa:
		f.add(secretFile, msg.GetStateDirectory())
	case *secretsv1.SdsServer:
		f.endpoint(msg.GetAddress())
	case interface{ GetSocket() string }:
		address := msg.GetSocket()
		if address == "" {
			address = f.implicit(publicVariable, "SPIFFE_ENDPOINT_SOCKET")
		}
		f.endpoint(address)
	case interface {
		GetApi() *secretsv1.KubernetesApi
	}:
		f.inKubernetes(msg.GetApi())
	}
}

func (f finder) endpoint(address string) {
	if path, ok := strings.CutPrefix(address, "unix:"); ok || !strings.Contains(address, ":") {
		f.add(socket, strings.TrimPrefix(path, "//"))
	} else {
		f.add(server, address)
	}
}

// inCommand takes an argument that names a file for a secret, as with cat, or for a script that may hold one.
func (f finder) inCommand(run []string) {
	if len(run) == 0 {
		return
	}
	if path, err := findProgram(run[0], f.directory); err == nil {
		f.add(program, path)
	} else if filepath.Base(run[0]) != run[0] {
		f.add(program, resolve(f.directory, run[0]))
	}
	for _, arg := range run[1:] {
		if info, err := os.Stat(resolve(f.directory, arg)); err == nil && info.Mode().IsRegular() {
			f.add(secretFile, arg)
		}
	}
}

func (f finder) inKubernetes(api *secretsv1.KubernetesApi) {
	if api.GetKubeconfig() == "" {
		if api.GetUrl() == "" {
			f.implicit(publicVariable, "KUBERNETES_SERVICE_HOST")
			f.implicit(publicVariable, "KUBERNETES_SERVICE_PORT")
			f.add(secretFile, podFolder+"/token")
		}
		return
	}
	path := resolve(f.directory, api.GetKubeconfig())
	f.add(secretFile, path)
	var kubeconfig struct {
		Clusters []struct {
			Cluster struct {
				CA string `yaml:"certificate-authority"`
			}
		}
		Users []struct {
			User struct {
				TokenFile string `yaml:"tokenFile"`
				Cert      string `yaml:"client-certificate"`
				Key       string `yaml:"client-key"`
			}
		}
	}
	// The source itself says what is wrong with the file.
	text, _ := compile.ReadFile(path)
	_ = yaml.Unmarshal(text, &kubeconfig)
	f.directory = filepath.Dir(path)
	for _, entry := range kubeconfig.Clusters {
		f.add(publicFile, entry.Cluster.CA)
	}
	for _, entry := range kubeconfig.Users {
		f.add(secretFile, entry.User.TokenFile)
		f.add(secretFile, entry.User.Key)
		f.add(publicFile, entry.User.Cert)
	}
}
