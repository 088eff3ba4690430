package run

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
	"github.com/sendling/sendling/internal/userpath"
)

const podFolder = "/var/run/secrets/kubernetes.io/serviceaccount"

// finder adds the items of one message.
type finder struct {
	*inventory
	item
	directory string
	environ   environment
}

// certificatesOf returns the source in a message that gives certificates alone, or nil.
func certificatesOf(msg proto.Message) *secretsv1.Source {
	switch msg := msg.(type) {
	case *secretsv1.Source:
		return msg.GetCaBundle()
	case *secretsv1.Connection:
		return msg.GetCa()
	case *secretsv1.SignedJwt:
		return msg.GetCertificate()
	case *secretsv1.KeyPair:
		if msg.GetKey() != nil {
			return msg.GetCert()
		}
	}
	return nil
}

func (f finder) add(kind kind, where string) {
	if where == "" {
		return
	}
	if kind == secretFile || kind == publicFile || kind == socket {
		where = userpath.Resolve(f.directory, where)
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
		f.add(program, userpath.Resolve(f.directory, run[0]))
	}
	for _, arg := range run[1:] {
		if path := asOpened(f.directory, arg); isRegular(path) {
			f.add(secretFile, path)
		}
		// The argument may be a script, or a flag with its value.
		for word := range strings.FieldsFuncSeq(arg, func(r rune) bool { return strings.ContainsRune(" \t\n\"'`<>|&;()=@", r) }) {
			f.variableOfProgram(word)
			path := asOpened(f.directory, f.environ.expandHome(os.Expand(word, f.variableOfProgram)))
			if _, err := exec.LookPath(path); err != nil && isRegular(path) {
				f.add(secretFile, path)
			}
		}
	}
}

// variableOfProgram returns a variable's value. Paths and the user's name are left to the command,
// which needs them too. Any other may be a mere setting, so its copies are not looked for.
func (f finder) variableOfProgram(name string) string {
	value, _ := f.environ.lookup(name)
	if _, err := os.Stat(value); err != nil && !slices.Contains([]string{"PATH", "HOME", "USER", "LOGNAME"}, name) {
		f.implicit(publicVariable, name)
	}
	return value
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
	path := userpath.Resolve(f.directory, api.GetKubeconfig())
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
	_ = document.Unmarshal(text, &kubeconfig)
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
