package kubernetes

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"

	"go.yaml.in/yaml/v3"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/connection"
	"github.com/sendling/sendling/internal/userpath"
)

// kubeconfig is one context of a file.
type kubeconfig struct {
	path, context string
	// server was made of text.
	text   []byte
	server *server
}

func compileKubeconfig(c source.Context, cfg *secretsv1.KubernetesApi) *kubeconfig {
	c = c.Field("kubeconfig")
	if cfg.GetUrl() != "" || cfg.GetToken() != nil || cfg.GetConnection() != nil {
		c.Fail("the file takes the place of url, token and connection", "remove either it or them")
	}
	k := &kubeconfig{path: c.File(cfg.GetKubeconfig()), context: cfg.GetContext()}
	if _, err := k.load(); errors.Is(err, fs.ErrNotExist) {
		c.Warn(err.Error() + "; the API server is not asked until the file can be read")
	} else if err != nil {
		c.Fail(err.Error(), "use a context whose cluster has a server and its CA, and whose user has a token, a tokenFile or a client certificate")
	}
	return k
}

// load returns the same pointer until the file changes.
func (k *kubeconfig) load() (*server, error) {
	text, err := compile.ReadFile(k.path)
	if err != nil {
		return nil, err
	}
	if k.server == nil || !bytes.Equal(text, k.text) {
		next, err := k.parse(text)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", k.path, err)
		}
		k.text, k.server = text, next
	}
	return k.server, nil
}

type kubeconfigFile struct {
	CurrentContext            string `yaml:"current-context"`
	Contexts, Clusters, Users []kubeconfigEntry
}

// kubeconfigEntry has a name and one of the rest.
type kubeconfigEntry struct {
	Name    string
	Context struct{ Cluster, User, Namespace string }
	Cluster kubeconfigCluster
	User    kubeconfigUser
}

type kubeconfigCluster struct {
	Server     string
	ServerName string `yaml:"tls-server-name"`
	CA         string `yaml:"certificate-authority"`
	CAData     string `yaml:"certificate-authority-data"`
	Insecure   bool   `yaml:"insecure-skip-tls-verify"`
	ProxyURL   string `yaml:"proxy-url"`
}

type kubeconfigUser struct {
	Token     string
	TokenFile string `yaml:"tokenFile"`
	Cert      string `yaml:"client-certificate"`
	CertData  string `yaml:"client-certificate-data"`
	Key       string `yaml:"client-key"`
	KeyData   string `yaml:"client-key-data"`
	// Others would each change who the caller is: exec, auth-provider, username, as and the like.
	Others map[string]yaml.Node `yaml:",inline"`
}

func findEntry(entries []kubeconfigEntry, kind, name string) (kubeconfigEntry, error) {
	i := slices.IndexFunc(entries, func(e kubeconfigEntry) bool { return e.Name == name })
	if i < 0 {
		return kubeconfigEntry{}, fmt.Errorf("it has no %s named %q", kind, name)
	}
	return entries[i], nil
}

func (k *kubeconfig) parse(text []byte) (*server, error) {
	var file kubeconfigFile
	if err := document.Unmarshal(text, &file); err != nil {
		return nil, fmt.Errorf("it is not a valid kubeconfig file at %w", err)
	}
	name := cmp.Or(k.context, file.CurrentContext)
	if file.CurrentContext == "" && document.IsBlank(text) {
		return nil, errors.New("it is empty")
	} else if name == "" {
		return nil, errors.New("it has no current-context, and context names none")
	}
	chosen, err := findEntry(file.Contexts, "context", name)
	if err != nil {
		return nil, err
	}
	cluster, err := findEntry(file.Clusters, "cluster", chosen.Context.Cluster)
	if err != nil {
		return nil, err
	}
	user, err := findEntry(file.Users, "user", chosen.Context.User)
	if err != nil && chosen.Context.User != "" {
		return nil, err
	}
	at := &server{namespace: chosen.Context.Namespace, token: k.token(user.User)}
	if at.namespace != "" && !isNamespace(at.namespace) {
		return nil, fmt.Errorf("context %q: %q is not the name of a namespace", name, at.namespace)
	}
	settings := connection.Settings{ServerName: cluster.Cluster.ServerName}
	if settings.CA, err = k.trust(cluster.Cluster); err != nil {
		return nil, fmt.Errorf("cluster %q: %w", cluster.Name, err)
	}
	settings.ClientCertificate, err = k.certificate(user.User)
	if err := cmp.Or(user.User.check(), err); err != nil {
		return nil, fmt.Errorf("user %q: %w", user.Name, err)
	}
	at.conn = connection.New(settings)
	if at.root, err = at.conn.ParseURL(cluster.Cluster.Server, connection.SendsSecret); err != nil {
		return nil, fmt.Errorf("the server of cluster %q: %w", cluster.Name, err)
	}
	return at, nil
}

func (k *kubeconfig) trust(cluster kubeconfigCluster) (connection.Supplier, error) {
	switch {
	case cluster.Insecure:
		return nil, errors.New("insecure-skip-tls-verify is not supported, since any server could then take the token and choose the secrets")
	case cluster.ProxyURL != "":
		return nil, errors.New("proxy-url is not supported")
	}
	ca, err := k.material("certificate-authority", cluster.CAData, cluster.CA)
	if err != nil || !ca.given() {
		return nil, err
	}
	return bundleFrom(ca), nil
}

func (user kubeconfigUser) check() error {
	for _, field := range slices.Sorted(maps.Keys(user.Others)) {
		if value := user.Others[field]; field != "extensions" && value.Tag != "!!null" && (value.Value != "" || len(value.Content) > 0) {
			return fmt.Errorf("%.40q is not supported", field)
		}
	}
	return nil
}

func (k *kubeconfig) certificate(user kubeconfigUser) (connection.Supplier, error) {
	chain, err := k.material("client-certificate", user.CertData, user.Cert)
	if err != nil {
		return nil, err
	}
	key, err := k.material("client-key", user.KeyData, user.Key)
	switch {
	case err != nil || !chain.given() && !key.given():
		return nil, err
	case !chain.given() || !key.given():
		return nil, errors.New("client-certificate and client-key need each other")
	}
	return certificateFrom(chain, key), nil
}

// token prefers the file, as kubectl does.
func (k *kubeconfig) token(user kubeconfigUser) func() (string, error) {
	switch {
	case user.TokenFile != "":
		return tokenFile(k.resolve(user.TokenFile))
	case user.Token != "":
		return func() (string, error) { return user.Token, nil }
	}
	return nil
}

func (k *kubeconfig) material(field, encoded, path string) (material, error) {
	data, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil {
		return material{}, fmt.Errorf("%s-data is not base64", field)
	}
	return material{data, k.resolve(path)}, nil
}

func (k *kubeconfig) resolve(path string) string {
	return userpath.ResolveOptional(filepath.Dir(k.path), path)
}
