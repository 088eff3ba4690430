package kubernetes

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/url"
	"path/filepath"
	"sync"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret/tokentext"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/connection"
)

// api is a compiled KubernetesApi. Calls are rare, so its files are read for each rather than watched.
type api struct {
	surroundings
	configuredNamespace string
	// kubeconfig is nil if the server never changes.
	kubeconfig *kubeconfig

	mu      sync.Mutex
	current *server
	closed  bool
}

// server is an API server and the credentials for it.
type server struct {
	conn *connection.Connection
	root *url.URL
	// token is nil if none is sent.
	token func() (string, error)
	// namespace is that of a kubeconfig's context.
	namespace string
}

func (s surroundings) compileAPI(c source.Context, cfg *secretsv1.KubernetesApi) *api {
	a := &api{surroundings: s, configuredNamespace: cfg.GetNamespace()}
	if cfg.GetNamespace() != "" && !isNamespace(cfg.GetNamespace()) {
		c.Field("namespace").Fail("this is not the name of a namespace", "use at most 63 lower-case letters, digits and hyphens")
	}
	if cfg.GetKubeconfig() != "" {
		a.kubeconfig = compileKubeconfig(c, cfg)
		return a
	}
	if cfg.GetContext() != "" {
		c.Field("context").Fail("only a kubeconfig file has contexts", "give kubeconfig, or remove this")
	}
	if cfg.GetUrl() == "" {
		a.current = s.compileInCluster(c, cfg.GetConnection())
	} else {
		// The Pod's token is for its own cluster, and is never sent to a URL unasked.
		conn := connection.Compile(c.Field("connection"), cfg.GetConnection())
		a.current = &server{conn: conn, root: conn.URL(c.Field("url").Scope, cfg.GetUrl(), connection.SendsSecret)}
		if a.current.root.RawQuery != "" {
			c.Field("url").Fail("the API server's URL cannot have a query", "remove it")
		}
	}
	a.current.conn.Share(s.sockets)
	if cfg.GetToken() != nil {
		a.current.token = c.Field("token").Text(cfg.GetToken()).NeedText
	}
	return a
}

func (s surroundings) compileInCluster(c source.Context, cfg *secretsv1.Connection) *server {
	own := &server{token: tokenFile(filepath.Join(s.podFolder, "token"))}
	if cfg.GetCluster() != "" {
		own.conn = connection.Compile(c.Field("connection"), cfg)
	} else {
		settings := connection.CompileSettings(c.Field("connection"), cfg)
		if settings.CA == nil {
			settings.CA = bundleFrom(material{path: filepath.Join(s.podFolder, "ca.crt")})
		}
		own.conn = connection.New(settings)
	}
	host, _ := c.LookupEnv("KUBERNETES_SERVICE_HOST")
	port, _ := c.LookupEnv("KUBERNETES_SERVICE_PORT")
	if host == "" || port == "" {
		c.Fail("this is not a Pod: KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not both set",
			"say how to reach the API server, with kubeconfig or url")
		return own
	}
	own.root = own.conn.URL(c.Scope, "https://"+net.JoinHostPort(host, port), connection.SendsSecret)
	return own
}

// server returns the same pointer until the kubeconfig file changes.
func (a *api) server() (*server, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return nil, net.ErrClosed
	}
	if a.kubeconfig != nil {
		next, err := a.kubeconfig.load()
		if err != nil {
			return nil, err
		}
		if a.current != next {
			if a.current != nil {
				a.current.conn.Close()
			}
			next.conn.Share(a.sockets)
			a.current = next
		}
	}
	return a.current, nil
}

func (a *api) close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.closed = true
	if a.current != nil {
		a.current.conn.Close()
	}
}

// locate returns the server, and the namespace: the one given, or else the default.
func (a *api) locate(given string) (at *server, namespace string, err error) {
	if at, err = a.server(); err != nil {
		return nil, "", err
	}
	if namespace = cmp.Or(given, a.configuredNamespace, at.namespace); namespace != "" {
		return at, namespace, nil
	}
	path := filepath.Join(a.podFolder, "namespace")
	data, err := compile.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return at, "default", nil
	}
	if namespace = tokentext.Trim(data); err == nil && !isNamespace(namespace) {
		err = fmt.Errorf("%s does not hold the name of a namespace; set namespace", path)
	}
	return at, namespace, err
}
